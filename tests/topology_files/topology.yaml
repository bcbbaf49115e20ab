---
- topology: network
  cluster_default: true
  tree:
    switches:
      - switch: spine
        children: leaf[1-2]
      - switch: leaf1
        nodes: n[1-2]
      - switch: leaf2
        nodes: n3,n4
- topology: racks
  cluster_default: false
  block:
    block_sizes:
      - 2
      - 4
    blocks:
      - block: rack1
        nodes: n[1-2]
      - block: rack2
        nodes: n[3-4]
- topology: none
  flat: true
