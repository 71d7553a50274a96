"""Where bytes come from: local files, URLs and archives, and the cache folder."""
