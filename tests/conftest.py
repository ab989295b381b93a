def pytest_addoption(parser):
    parser.addoption("--stock", metavar="URL", help="a running web UI without Warmload")
    parser.addoption("--warmload", metavar="URL", help="a running web UI with Warmload")
    parser.addoption("--checkpoints", metavar="A,B,...", help="the checkpoints to compare (default: all)")
