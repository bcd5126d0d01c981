"""Error rates on a labeled dataset of scans, in the terms of ISO/IEC 19795."""
