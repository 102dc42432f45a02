"""Images, their transforms, and ImageNet."""
