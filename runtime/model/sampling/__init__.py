"""From logits to tokens: what a request may ask for, and the sampler that does it on the device."""
