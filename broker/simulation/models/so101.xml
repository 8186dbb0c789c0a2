<!--
  The SO-101 arm on a table. SI units and radians.

  Figures from MuJoCo Menagerie, robotstudio_so101 at 4c358ef (Apache-2.0), after TheRobotStudio's
  SO-ARM100 design. Meshes are left out: motion without contact is identical; with contact the tip
  differs by up to 21 mm. Servo gains are the published ones, not checked against hardware. The tip
  site follows Menagerie's convention; TheRobotStudio's own model puts it 19.9 mm away.

  These bytes are part of the model digest: after any edit, earlier evidence no longer replays.
-->
<mujoco model="so101">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" iterations="10" ls_iterations="20"
          impratio="10"/>

  <default>
    <default class="so101">
      <joint type="hinge" axis="0 0 1" damping="0.6" frictionloss="0.052" armature="0.028"/>
      <position kp="998.22" kv="2.731" forcerange="-2.94 2.94" inheritrange="1"/>
      <default class="fingertip">
        <geom condim="6" friction="1 0.005 0.0005" solref="0.01 1" priority="1"/>
      </default>
    </default>
  </default>

  <worldbody>
    <geom name="table" type="plane" size="1 1 0.1"/>
    <body name="base" pos="0 0 0" childclass="so101">
      <inertial mass="0.147" pos="0.0137179 -5.19711e-05 0.0334843" quat="0.420519251 0.558762531 0.571979923 0.428703814"
                diaginertia="0.000136126878 0.000131807279 0.000113232843"/>
      <body name="shoulder" pos="0.0388353 0 0.0624" quat="0 0 -1 0">
        <inertial mass="0.100006" pos="-0.0307604 -1.7e-05 -0.0252713" quat="0.999864569 0.00149567883 0.00970839599 0.0132043161"
                  diaginertia="8.37835512e-05 8.10388089e-05 2.39552398e-05"/>
        <joint name="shoulder_pan" range="-1.91986 1.91986"/>
        <geom type="box" size="0.023 0.015 0.01" pos="-0.030399 0.000422 -0.0387" quat="0.5 0.5 0.5 -0.5"/>
        <geom type="box" size="0.038 0.025 0.02" pos="-0.025 0 0" quat="0.5 0.5 -0.5 0.5"/>
        <body name="upper_arm" pos="-0.0303992 -0.0182778 -0.0542" quat="0.5 -0.5 -0.5 -0.5">
          <inertial mass="0.103" pos="-0.089847 -0.008382 0.018409" quat="0.453194718 0.454062913 0.541891096 0.542950697"
                    diaginertia="0.00015087316 0.000142486983 3.72450563e-05"/>
          <joint name="shoulder_lift" range="-1.7453293 1.7453293"/>
          <geom type="box" size="0.01 0.07 0.03" pos="-0.06 0 0.02" quat="0 -0.707106781 0.707106781 0"/>
          <geom type="box" size="0.01 0.02 0.015" pos="-0.12 -0.014 0.0182" quat="0 1 0 0"/>
          <body name="lower_arm" pos="-0.11257 -0.028 0" quat="0.707106781 0 0 0.707106781">
            <inertial mass="0.104" pos="-0.09807 0.0032438 0.018283" quat="0.510729288 0.517005687 0.487966356 0.483476524"
                      diaginertia="0.0001602617 0.000145303644 2.83124569e-05"/>
            <joint name="elbow_flex" range="-1.69 1.69"/>
            <geom type="box" size="0.07 0.01 0.03" pos="-0.05 0 0.0182" quat="0 1 0 0"/>
            <geom type="box" size="0.023 0.013 0.018" pos="-0.125 0.005 0.018" quat="0 -1 0 0"/>
            <body name="wrist" pos="-0.1349 0.0052 0" quat="0.707106781 0 0 -0.707106781">
              <inertial mass="0.079" pos="-0.000103312 -0.0386143 0.0281156" quat="0.967143391 0.254226292 0.00162226197 -0.000146306981"
                        diaginertia="3.68264793e-05 2.74473772e-05 1.89434434e-05"/>
              <joint name="wrist_flex" range="-1.658063 1.658063"/>
              <geom type="box" size="0.029 0.015 0.018" pos="0 -0.0424 0.0256" quat="0.5 0.5 0.5 -0.5"/>
              <geom type="box" size="0.027 0.01 0.03" pos="0 -0.02 0.0191" quat="0.5 -0.5 -0.5 -0.5"/>
              <body name="gripper" pos="0 -0.0611 0.0181" quat="0.0172091082 -0.0172091082 0.706897338 0.706897338">
                <inertial mass="0.087" pos="0.000214 0.000245 -0.025187" quat="0.600717383 0.355993072 0.35862995 0.619509578"
                          diaginertia="4.3373493e-05 3.77228852e-05 2.42839218e-05"/>
                <joint name="wrist_roll" range="-2.7438473 2.7438473"/>
                <site name="gripperframe" pos="0.012 -0.000218 -0.098127"/>
                <site name="fingertips" pos="-0.008 0 -0.1"/>
                <geom type="box" size="0.01 0.01 0.018" pos="0 -0.000218 0.00095" quat="0 1 0 0"/>
                <geom class="fingertip" type="box" size="0.0325 0.015 0.015" pos="-0.0025 0 -0.022"/>
                <geom class="fingertip" type="box" size="0.01 0.015 0.005" pos="-0.024 0 -0.04"/>
                <geom class="fingertip" type="sphere" size="0.00075" pos="-0.0081 0 -0.101"/>
                <geom class="fingertip" type="sphere" size="0.00075" pos="-0.0081 0.0035 -0.0975"/>
                <geom class="fingertip" type="sphere" size="0.00075" pos="-0.0081 -0.0035 -0.0975"/>
                <geom class="fingertip" type="capsule" size="0.0011 0.002" pos="-0.009 0 -0.103" quat="0.707388269 0.706825181 0 0"/>
                <geom class="fingertip" type="box" size="0.001 0.004 0.004" pos="-0.009 0 -0.0982"/>
                <geom class="fingertip" type="box" size="0.001 0.005 0.006" pos="-0.0108 0 -0.0905"/>
                <geom class="fingertip" type="box" size="0.001 0.009 0.008" pos="-0.0125 0 -0.0727"/>
                <geom class="fingertip" type="box" size="0.001 0.01 0.008" pos="-0.0143 0 -0.053"/>
                <body name="camera_mount" pos="0 0 0">
                  <inertial mass="0.012" pos="-0.000931602165 0.0501595318 -0.0354381548" quat="-0.370991224 0.603918145 -0.598015366 -0.374200493"
                            diaginertia="4.87199635e-06 3.83376424e-06 1.17272829e-06"/>
                  <geom class="fingertip" type="box" size="0.015 0.015 0.003" pos="-0.0025 0.03 -0.03"/>
                  <geom class="fingertip" type="box" size="0.021 0.021 0.003" pos="-0.001 0.06 -0.04" quat="0.962425198 -0.271546937 0 0"/>
                </body>
                <body name="jaw" pos="0.0202 0.0188 -0.0234" quat="0.707106781 0.707106781 0 0">
                  <inertial mass="0.012" pos="-0.001575 -0.0300244 0.0192755" quat="0.695265041 0.717965037 -0.0245617995 -0.023009699"
                            diaginertia="6.63582397e-06 5.29092012e-06 1.8652259e-06"/>
                  <joint name="gripper" range="-0.174533 1.7453292"/>
                  <geom class="fingertip" type="box" size="0.01 0.01 0.015" pos="0 -0.013 0.019"/>
                  <geom class="fingertip" type="sphere" size="0.00075" pos="-0.012 -0.078 0.0192"/>
                  <geom class="fingertip" type="sphere" size="0.00075" pos="-0.012 -0.0745 0.0225"/>
                  <geom class="fingertip" type="sphere" size="0.00075" pos="-0.012 -0.0745 0.0155"/>
                  <geom class="fingertip" type="box" size="0.001 0.004 0.004" pos="-0.0113 -0.076 0.01875"/>
                  <geom class="fingertip" type="box" size="0.001 0.005 0.006" pos="-0.0093 -0.067 0.01875"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position class="so101" name="shoulder_pan" joint="shoulder_pan"/>
    <position class="so101" name="shoulder_lift" joint="shoulder_lift"/>
    <position class="so101" name="elbow_flex" joint="elbow_flex"/>
    <position class="so101" name="wrist_flex" joint="wrist_flex"/>
    <position class="so101" name="wrist_roll" joint="wrist_roll"/>
    <position class="so101" name="gripper" joint="gripper"/>
  </actuator>
</mujoco>
