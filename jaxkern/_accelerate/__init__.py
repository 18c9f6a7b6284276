"""`accelerate`: finds jaxkern's ops in a function that was written without them."""
