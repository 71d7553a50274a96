"""`vlm-stream compare`: the rows and splits of a config, through stock and through the plugin."""
