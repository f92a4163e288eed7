"""`forerun doctor`: checks of a device's fast paths, on data that is made up on the spot."""
