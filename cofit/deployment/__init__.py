"""Generation of Docker Compose projects, images and key directories."""
