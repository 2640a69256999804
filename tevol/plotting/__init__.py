"""Styles and drawing routines behind the public functions of `tevol.plot`."""
