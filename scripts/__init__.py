"""Scripts for developers. Run each from the root of the checkout, as `python -m scripts.NAME`."""
