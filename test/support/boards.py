"""The files of three Jetsons, written from NVIDIA's documentation. None was copied from a real board."""


def _modes(current, *names):
    modes = "".join(f"< POWER_MODEL ID={number} NAME={name} >\nGPU MAX_FREQ -1\n\n" for number, name in names)
    return {
        "etc/nvpmodel.conf": f"# < POWER_MODEL ID=9 NAME=MAXN_IN_A_COMMENT >\n{modes}< PM_CONFIG DEFAULT=0 >\n",
        "var/lib/nvpmodel/status": f"pmode:{current:04d}",
    }


def _identity(model, major, revision):
    return {
        "sys/firmware/devicetree/base/model": f"{model}\0",
        "etc/nv_tegra_release": f"# R{major} (release), REVISION: {revision}, GCID: 1, BOARD: generic, EABI: aarch64\n",
    }


def _clock(folder, node, *mhz):
    files = {f"{name}_freq": f"{value * 1e6:.0f}\n" for name, value in zip(("cur", "min", "max"), mhz, strict=True)}
    files["device/of_node/name"] = f"{node}\0"
    return {f"sys/class/devfreq/{folder}/{name}": text for name, text in files.items()}


def _zones(*millidegrees):
    return {f"sys/class/thermal/thermal_zone{n}/temp": f"{value}\n" for n, value in enumerate(millidegrees)}


def _cooling(*devices):
    return {
        f"sys/class/thermal/cooling_device{number}/{name}": f"{value}\n"
        for number, device in enumerate(devices)
        for name, value in zip(("type", "cur_state"), device, strict=True)
    }


def _rails(address, *rails):
    files = {"in7_label": "sum of shunt voltages", "in7_input": 9999, "curr4_input": 9999}
    for n, (label, millivolts, milliamps) in enumerate(rails, start=1):
        files |= {f"in{n}_label": label, f"in{n}_input": millivolts, f"curr{n}_input": milliamps}
    return {f"sys/bus/i2c/drivers/ina3221/{address}/hwmon/hwmon1/{name}": f"{text}\n" for name, text in files.items()}


def over_current(*counts):
    files = {f"sys/class/hwmon/hwmon3/oc{n}_event_cnt": f"{count}\n" for n, count in enumerate(counts, start=1)}
    return {"sys/class/hwmon/hwmon0/name": "pwmfan\n", "sys/class/hwmon/hwmon3/name": "soctherm_oc\n", **files}


# In MAXN, after jetson_clocks: nothing to warn of.
AGX_ORIN = {
    **_identity("NVIDIA Jetson AGX Orin Developer Kit", 36, "4.4"),
    **_modes(0, (0, "MAXN"), (1, "MODE_15W"), (2, "MODE_30W"), (3, "MODE_50W")),
    **_clock("15340000.vic", "vic", 115.2, 115.2, 729.6),
    **_clock("17000000.gpu", "gpu", 1300.5, 1300.5, 1300.5),
    "sys/class/devfreq/17000000.gpu/device/load": "874\n",
    **_zones(51250, -256000, 53500),
    **_cooling(("cpufreq-cpu0", 0), ("devfreq-17000000.gpu", 0), ("pwm-fan", 2)),
    **_rails("1-0040", ("VDD_GPU_SOC", 20000, 1000), ("VDD_CPU_CV", 20000, 200), ("VIN_SYS_5V0", 5000, 1200)),
    **_rails("1-0041", ("NC", 0, 0), ("VDDQ_VDD2_1V8AO", 5000, 400), ("NC", 0, 0)),
    **over_current(0, 0, 0),
}

# As it comes out of the box.
ORIN_NANO = {
    **_identity("NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super", 36, "4.3"),
    **_modes(0, (0, "15W"), (1, "25W"), (2, "MAXN_SUPER"), (3, "7W")),
    **_clock("17000000.ga10b", "ga10b", 306, 306, 612),
    "sys/class/devfreq/17000000.ga10b/device/load": "0\n",
    **_zones(47000, 48125),
    **_cooling(("devfreq-17000000.ga10b", 0)),
    **_rails("1-0040", ("VDD_IN", 5000, 1400), ("VDD_CPU_GPU_CV", 5000, 300), ("VDD_SOC", 5000, 280)),
    **over_current(0, 2, 40),
}

# Too hot.
THOR = {
    **_identity("NVIDIA Jetson AGX Thor Developer Kit", 38, "2.1"),
    **_modes(1, (0, "MAXN"), (1, "120W")),
    **_clock("gpu-gpc-0", "gb10b", 1386, 1386, 1386),
    **_clock("gpu-nvd-0", "gb10b", 315, 315, 1692),
    **_zones(109500, 98000),
    **_cooling(("devfreq-gpu-gpc-0", 3)),
    **_rails("2-0040", ("VDD_GPU", 20000, 3000), ("VDD_CPU_SOC_MSS", 20000, 1000), ("VIN_SYS_5V0", 5000, 2000)),
}


def write_board(root, files):
    """Each file changes in one step, as a kernel's does."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "next").write_text(text)
        (root / "next").replace(root / name)
    return root
