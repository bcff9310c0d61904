#!/bin/bash
if dpkg --status hello && [[ $(</app/greeting.txt) == "hello, world" ]]; then
  echo 1 > /logs/verifier/reward.txt
else
  echo 0 > /logs/verifier/reward.txt
fi
