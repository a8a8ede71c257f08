"""What the readers of tables and of other formats share about Arrow's types."""

import pyarrow as pa

LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
