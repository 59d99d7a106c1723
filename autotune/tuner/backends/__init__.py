"""What takes the times: this machine's GPUs, a Ray cluster's, or a recording."""
