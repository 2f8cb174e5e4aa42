"""Tools under the names that the classic fx2trt gave them."""
