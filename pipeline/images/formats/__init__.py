"""A reader for each image format. It decodes the whole image rightly, or says why it cannot."""
