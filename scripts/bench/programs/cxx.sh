#!/bin/bash
# Debian package: g++
# The C++ front end instantiating templates. The work happens in a child process, cc1plus.
# It prints nothing; the exit status is the result.
exec /usr/bin/g++ -std=c++17 -fsyntax-only "$DATA/templates.cpp"
