"""The file that `vlm-stream register-path` names. ms-swift puts its folder on `sys.path`, so it stays alone here."""

from vlm_data_plugin.hosts.swift.workflow import install

install()
