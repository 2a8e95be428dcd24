"""The rules that infer the kind of a field which the setting `decode` leaves open.

That is a field under `auto`, or under `audio` without a rate. When a mix is built,
`process/kind_inferrer.py` collects what a subset's first samples hold in each field, and the rules
decide:

- `image_rules.py`: images become `rgb` or `depth`, by the traits that `image_traits.py` reads.
- `array_rules.py`: arrays become `array`, unless they look like pictures.
- Sound keeps its sample rate, if it has only one.

Where a guess could give a wrong value, a rule raises `Ambiguity`, and the user gets a `decode:`
line to paste. The first two modules also check that each later sample fits what was inferred.
"""
