"""Users' files of texts and images, as records."""
