"""Labelled images from arrays, folders, CSV lists and TFDS."""
