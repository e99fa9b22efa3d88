"""Builds the four classes from one set of options, and installs them in place of stock's."""
