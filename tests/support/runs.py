import hookbus


def stream(bus):
    scalars = hookbus.read_run(bus.path).scalars
    return {name: list(zip(s.steps, s.values, strict=True)) for name, s in scalars.items()}


def steps(bus, name):
    return hookbus.read_run(bus.path).scalars[name].steps


def values(bus, name):
    return hookbus.read_run(bus.path).scalars[name].values


def media(bus, name):
    return [record for record in hookbus.read_run(bus.path).media if record.name == name]


def faults(bus):
    return hookbus.read_run(bus.path).faults


def train(rig, *plugins, **options):
    with hookbus.Bus(plugins=plugins, **{"strict": True, **options}) as bus:
        bus.wrap(rig.trainer, **rig.wrap_options)
        rig.fit()
    assert not (options.get("strict", True) and faults(bus)), faults(bus)
    return bus
