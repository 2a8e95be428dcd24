# yaml-language-server: $schema=schema.json
# A mix from S3 that moves towards the better data late in training.
# Run `shardmix index configs/s3-schedule.yaml` once. Credentials come from the usual AWS variables or files.
batch_size: 64
stop: {steps: 1000}                      # short epochs, whose passes go on in the next
on_error: substitute                     # replace damaged samples, and count them
schedule:
  - {step: 20000, ramp: 10000, weights: {art: 50%}}
subsets:
  web:
    shards: s3://${BUCKET}/web/web-{000..003}.tar
    storage_options: &s3 {endpoint_url: "${S3_ENDPOINT}"}   # leave this out for AWS itself
  art:
    shards: s3://${BUCKET}/art/*.tar
    storage_options: *s3
    weight: 10%
