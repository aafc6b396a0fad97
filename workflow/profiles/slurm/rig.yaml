rig: glm52
