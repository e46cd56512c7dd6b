- name: canned
  _target_: tests.verl.main_ppo.responses.Loop
