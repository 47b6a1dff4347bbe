"""What happens to a tensor that autograd saves: it is guarded, packed, compressed or swapped."""
