sections = {}


def cache(section):
    return sections.setdefault(section, {})


def dump_cache():
    pass
