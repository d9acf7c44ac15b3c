"""The two files that users write: the manifest and the site."""
