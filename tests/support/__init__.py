"""What the tests share: files, stand-in devices and a stand-in host."""
