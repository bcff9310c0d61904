#!/bin/bash
set -e
apt-get update
apt-get install --yes hello
hello --traditional > greeting.txt
