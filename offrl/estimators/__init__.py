"""Estimates what a policy is worth from logged episodes alone. `offrl.evaluation.estimate` ranks policies with this.

To add an estimator, write a function from `Evidence` to an `Interval`, and list it in `ESTIMATORS`. Both go in
`registry`, which has an example. Its figure then comes in each result's JSON, and a warning says when it disagrees
with the headline estimate. To rank by it, change `Scorer.headline`.

- `registry` lists the estimators, and says what each is given.
- `scoring` runs them for one policy, chooses the headline that policies are ranked by; `cautions` words the warnings.
- `logged` holds the episodes, `thinning` mends those that were cut off, and `decisions` is what a policy does in them.
- `fitted` is fitted Q evaluation, with a table (`tabular`) or a network (`network`).
- `importance` is importance sampling and the doubly robust estimator.
- `marginal` is the marginalised doubly robust estimator.
- `support` checks that the data has actions like the policy's. It and `marginal` compare states as `points`.
- `intervals` makes 95% intervals by resampling episodes.
"""
