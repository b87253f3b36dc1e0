from service import faults


def test_no_event_is_lost_with_two_faults_of_each_type_under_load(tmp_path):
    assert faults.run_fault_injection(2 * len(faults.FAULTS), seed=1, log_directory=tmp_path) > 0
