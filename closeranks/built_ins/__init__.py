"""What a client, the control plane and a rank must all know of the built-in programs in workers/workloads."""
