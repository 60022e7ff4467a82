module marcot

go 1.24
