"""What the attention kernels share: sequences, paging, the band of keys, masks, and blocks in scratch."""
