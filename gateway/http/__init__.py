"""HTTP/1.1 on the call path, in both directions: llhttp's parser on a socket, and nothing more.

A general client's conveniences are each a fault in a proxy (cookies shared between tenants,
redirects, decompression, default timeouts, a hidden cap on connections), and a general server
passes on a token only by waking a task. Together they also cost more than all the policies do.
"""
