"""Image feature extractors: HOG and k-means patch features. A model stores its fitted extractor."""
