"""What ranks, nodes and the control plane say to each other."""
