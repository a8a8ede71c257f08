"""Writes one HTML file about datasets and runs.

- `report` is the public function, and `page` the document around the sections.
- `datasets` makes a dataset's section, with the charts of `distributions`.
- `runs` makes the runs' sections. `history` reads each run and `groups` joins seeds; `curves`, `returns` and
  `estimates` show them. `sweeps` shows a sweep's table, and `figure` saves the curves as a picture.
- `decision` is the page of `improve`.
- `markup`, `charts` and `intervals` are the building blocks: escaped HTML, SVG plots, and rows on a shared scale.
"""
