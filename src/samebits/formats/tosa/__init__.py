"""TOSA 1.0 files.

```
bytes ◄─ flatbuffer ─► Module ─ reader ─► Graph
          validator ◄────┘ ▲─── writer ◄─ legalize ◄─ Graph
```
"""
