# Keys are scalars too, so `on` and `0x10` change.
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data:
  on: a
  0x10: b
  clock: 12:30:45
  version: 1.2.3
  tagged: !!str 80
  binary: !!binary aGk=
  folded: >-
    one
    two
binaryData:
  bytes: AAH/
