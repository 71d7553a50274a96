"""Turns the plugin on when ms-swift imports this file. `vlm-stream register-path` prints the path of this file.

ms-swift adds this folder to `sys.path`, so the folder must contain no other module.
"""

from vlm_data_plugin.hosts.swift.workflow import install

install()
