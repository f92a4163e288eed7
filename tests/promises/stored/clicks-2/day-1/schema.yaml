# forerun's schema 64f00ad4. Edit a copy, and give it to a new run as --schema.
label: "label"
label_threshold: null
weight: "sample_weight"
user: "user_id"
time: "time"
time_format: "iso"
time_features: ["hour", "weekday"]
value_separator: "|"
pooling: mean
# A column is dense, categorical or ignored. With options, that is written as
# {kind: dense, width: 64} or {kind: categorical, separator: "^", pooling: mean}.
columns:
  "price": dense
  "age": dense
  "image": {kind: dense, width: 2}
  "user_id": categorical
  "item": categorical
  "day": categorical
  "tags": categorical
