"""From positions to batches: loading rows, replacing bad ones, and accounting for both. It knows no trainer."""
