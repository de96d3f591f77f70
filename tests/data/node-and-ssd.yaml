# A whole node, with two SSDs from its own chassis.
version: 1
resources:
  - type: slot
    count: 1
    label: pair
    with:
      - type: node
        count: 1
        exclusive: true
      - type: ssd
        count: 600
tasks:
  - command: [hostname]
    slot: pair
    count: { per_slot: 1 }
attributes:
  system:
    duration: 600
