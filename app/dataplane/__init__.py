"""Whether, when and where a request runs, whichever transport it came by."""
