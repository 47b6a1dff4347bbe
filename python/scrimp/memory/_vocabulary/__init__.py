"""A large vocabulary without whole logits, and with one dense gradient for a tied embedding."""
