"""Make every edit of a weight count, also while a forward has left the weight unsharded."""
