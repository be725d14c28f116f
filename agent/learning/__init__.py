"""A site's own moments, their diffusion across the network, and the estimate."""
