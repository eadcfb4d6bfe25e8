"""Every command's options, once. Flags, job files and recipes all follow from them."""
