#!/bin/bash
# Debian package: libxml2-utils
# libxml2: build a large DOM, query it, free it.
exec /usr/bin/xmllint --xpath 'count(//book[@year > 1960 and price < 100]/author[contains(., "e")])' "$DATA/catalog.xml"
