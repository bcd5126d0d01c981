"""Points the package's Python at the system's time zones and certificates.

Otherwise it would look for them in the folder that it was built in.
"""

import os

os.environ.setdefault("PYTHONTZPATH", "/usr/share/zoneinfo")
os.environ.setdefault("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt")
