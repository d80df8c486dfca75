"""Prints what NVML answers about card 0 of this machine, for stand_in/recorded.json. The UUID is replaced."""

import json

import pynvml

MADE_UP_UUID = "GPU-00000000-1111-2222-3333-444444444444"


def answer(call, *arguments):
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        return {"error": error.value}


def record():
    pynvml.nvmlInit()
    card, events = pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlEventSetCreate()
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    return {
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "card": {
            "uuid": MADE_UP_UUID,
            "name": answer(pynvml.nvmlDeviceGetName, card),
            "mig_mode": answer(pynvml.nvmlDeviceGetMigMode, card),
            "most_slices": answer(pynvml.nvmlDeviceGetMaxMigDeviceCount, card),
            "ecc_errors": answer(pynvml.nvmlDeviceGetTotalEccErrors, card, *uncorrected),
            "remapped_rows": answer(pynvml.nvmlDeviceGetRemappedRows, card),
            "clock_reasons": answer(pynvml.nvmlDeviceGetCurrentClocksEventReasons, card),
            "processes": [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)],
            "register": answer(pynvml.nvmlDeviceRegisterEvents, card, pynvml.nvmlEventTypeXidCriticalError, events),
        },
        "no_event": answer(pynvml.nvmlEventSetWait_v2, events, 10),
        "no_such_uuid": answer(pynvml.nvmlDeviceGetHandleByUUID, MADE_UP_UUID),
        "no_such_slice": answer(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, 0),
    }


if __name__ == "__main__":
    print(json.dumps(record(), indent=2))
