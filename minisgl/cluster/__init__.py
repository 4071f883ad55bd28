"""--executor ray: the ranks as actors on a Ray cluster. Only this package imports Ray."""

import os

# Ray reads these as it is imported. The second keeps a cluster that we start on loopback, on Linux too.
if os.environ.get("RAY_ADDRESS", "") in ("", "local"):
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
